#include <complex.h>
#include <stdio.h>

int main(void) {
    double complex z = (1.0 + 2.0 * I) * (3.0 - 1.0 * I);
    printf("%.1f%+.1fi\n", creal(z), cimag(z));
    return 0;
}
