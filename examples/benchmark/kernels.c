/* Runs the kernel that its argument names, and prints how long that took. */
#include <stdio.h>
#include <string.h>
#include <time.h>

enum { LIMIT = 5000000, SIZE = 300, STARTS = 100000 };

static long sieve(void) {
    static char is_composite[LIMIT];
    long primes = 0;
    for (long n = 2; n < LIMIT; n++) {
        if (is_composite[n])
            continue;
        primes++;
        for (long multiple = n * n; multiple < LIMIT; multiple += n)
            is_composite[multiple] = 1;
    }
    return primes;
}

static long matmul(void) {
    static int a[SIZE][SIZE], product[SIZE][SIZE];
    for (int i = 0; i < SIZE; i++)
        for (int j = 0; j < SIZE; j++)
            a[i][j] = (i + j) % 7;
    for (int i = 0; i < SIZE; i++)
        for (int k = 0; k < SIZE; k++)
            for (int j = 0; j < SIZE; j++)
                product[i][j] += a[i][k] * a[k][j];
    long trace = 0;
    for (int i = 0; i < SIZE; i++)
        trace += product[i][i];
    return trace;
}

static long collatz(void) {
    long steps = 0;
    for (long start = 1; start < STARTS; start++)
        for (long n = start; n != 1; steps++)
            n = n % 2 ? 3 * n + 1 : n / 2;
    return steps;
}

static double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        long (*run)(void);
    } kernels[] = {{"sieve", sieve}, {"matmul", matmul}, {"collatz", collatz}};
    for (size_t i = 0; argc == 2 && i < sizeof kernels / sizeof *kernels; i++) {
        if (strcmp(argv[1], kernels[i].name) == 0) {
            double began = now_ms();
            long result = kernels[i].run();
            printf("%ld in %.3f ms\n", result, now_ms() - began);
            return 0;
        }
    }
    fputs("usage: kernels sieve|matmul|collatz\n", stderr);
    return 2;
}
