#include <stdio.h>

unsigned average(unsigned low, unsigned high);

int main(void) {
    unsigned found = average(3000000000u, 4000000000u);
    if (found == 3500000000u)
        return 0;
    fprintf(stderr, "error: expected 3500000000, got %u\n", found);
    return 1;
}
