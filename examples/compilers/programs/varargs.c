#include <stdarg.h>
#include <stdio.h>

/* More arguments than registers, so that some travel on the stack. */
static double weighted_sum(int count, ...) {
    va_list pairs;
    double sum = 0;
    va_start(pairs, count);
    while (count--) {
        int weight = va_arg(pairs, int);
        sum += weight * va_arg(pairs, double);
    }
    va_end(pairs);
    return sum;
}

int main(void) {
    printf("%.2f\n", weighted_sum(9, 1, .5, 2, .5, 3, .5, 4, .5, 5, .5, 6, .5, 7, .5, 8, .5, 9, .25));
    return 0;
}
