IFS=:
fields='a:b c::d'
set -- $fields
echo "$#"
printf '<%s>\n' "$@"
