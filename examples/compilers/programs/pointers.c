#include <stdio.h>
#include <stdlib.h>

static int descending(const void *a, const void *b) { return *(const int *)b - *(const int *)a; }

int main(void) {
    int numbers[] = {3, 14, 1, 5, 9};
    qsort(numbers, 5, sizeof *numbers, descending);
    for (int *at = numbers; at < numbers + 5; at++) printf("%d at %p\n", *at, (void *)at);
    return 0;
}
