trap 'echo "leaving with $?"' EXIT
(exit 3) || echo "subshell gave $?"
echo data >file
cat <file
