/* Returns the mean of two numbers with low <= high, rounded down. */
unsigned average(unsigned low, unsigned high) {
    return low + (high - low) / 2;
}
