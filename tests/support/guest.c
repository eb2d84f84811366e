/* One program for every kind of device: with the C library, or with -DBARE on QEMU's `virt` through semihosting.
 *
 * Its arguments are steps: say WORD, cat FILE, write FILE WORD, hang, exit N. */

#ifdef BARE
static long host(long operation, long *block) {
    register long x0 __asm__("x0") = operation;
    register long *x1 __asm__("x1") = block;
    __asm__ volatile("hlt #0xf000" : "+r"(x0) : "r"(x1) : "memory");
    return x0;
}
#else
#include <fcntl.h>
#include <unistd.h>
#endif

static long length(const char *text) {
    long n = 0;
    while (text[n]) n++;
    return n;
}

#ifdef BARE
static void put(const char *text, long n) { while (n--) *(volatile char *)0x09000000 = *text++; }
static long open_file(const char *path, int writes) { return host(1, (long[]){(long)path, writes ? 4 : 0, length(path)}); }
static long read_file(long fd, char *data, long n) { return n - host(6, (long[]){fd, (long)data, n}); }
static void write_file(long fd, const char *data, long n) { host(5, (long[]){fd, (long)data, n}); }
static void hang(void) { for (;;) __asm__ volatile("wfi"); }
#else
static void put(const char *text, long n) { write(1, text, n); }
static long open_file(const char *path, int writes) { return open(path, writes ? O_WRONLY | O_CREAT : O_RDONLY, 0644); }
static long read_file(long fd, char *data, long n) { return read(fd, data, n); }
static void write_file(long fd, const char *data, long n) { write(fd, data, n); }
static void hang(void) { for (;;) pause(); }
#endif

int main(int count, char **words) {
    static char data[4096];
    for (int i = 1; i < count; i++) {
        char step = words[i][0];
        if (step == 'h') hang();
        char *word = words[++i];
        if (step == 'e') return word[0] - '0';
        if (step == 's') put(word, length(word)), put("\n", 1);
        if (step != 'c' && step != 'w') continue;
        long fd = open_file(word, step == 'w');
        if (fd < 0) return 9;
        if (step == 'c') put(data, read_file(fd, data, sizeof data));
        if (step == 'w') i++, write_file(fd, words[i], length(words[i]));
    }
    return 0;
}

#ifdef BARE
void start(void) {
    static char line[2048], *words[64];
    int count = 0;
    host(0x15, (long[]){(long)line, sizeof line});
    for (char *at = line; *at; at++) {
        if (at == line || !at[-1]) words[count++] = at;
        if (*at == ' ') *at = 0;
    }
    char status = '0' + main(count, words);
    put("EXIT ", 5), put(&status, 1), put("\n", 1);
    hang();
}
__asm__(".global _start\n_start: mov x0, #0x40800000; mov sp, x0; b start");
#endif
