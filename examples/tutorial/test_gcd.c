#include <stdio.h>

unsigned gcd(unsigned a, unsigned b);

int main(void) {
    unsigned found = gcd(84, 36);
    if (found == 12)
        return 0;
    fprintf(stderr, "error: expected 12, got %u\n", found);
    return 1;
}
