#include <stdio.h>

int main(void) {
#ifdef __TINYC__
    puts("Tiny C");
#elif defined __GNUC__
    puts("GNU C");
#endif
    return 0;
}
