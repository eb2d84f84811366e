#include <stdio.h>

enum { LIMIT = 100000 };
static char composite[LIMIT];

int main(void) {
    int count = 0, last = 0;
    for (int n = 2; n < LIMIT; n++) {
        if (composite[n]) continue;
        count++;
        last = n;
        for (int multiple = 2 * n; multiple < LIMIT; multiple += n) composite[multiple] = 1;
    }
    printf("%d primes below %d; the last is %d\n", count, LIMIT, last);
    return 0;
}
