/* Prints the value of each line of reverse Polish notation. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEPTH = 64 };

static const char *evaluate(char *line, long *result) {
    long stack[DEPTH];
    int size = 0;
    for (char *word = strtok(line, " \r\n"); word; word = strtok(NULL, " \r\n")) {
        if (word[1] || !strchr("+-*/", word[0])) {
            if (size == DEPTH) return "too deep";
            stack[size++] = strtol(word, NULL, 10);
            continue;
        }
        if (size < 2) return "an operand is missing";
        long right = stack[--size], *left = &stack[size - 1];
        switch (word[0]) {
        case '+': *left += right; break;
        case '-': *left -= right; break;
        case '*': *left *= right; break;
        default:
            if (!right) return "division by zero";
            *left /= right;
        }
    }
    if (size != 1) return "not one value";
    *result = stack[0];
    return NULL;
}

int main(void) {
    char line[1024];
    while (fgets(line, sizeof line, stdin)) {
        long result;
        const char *error = evaluate(line, &result);
        if (error) printf("error: %s\n", error);
        else printf("%ld\n", result);
    }
    return 0;
}
