path=/usr/lib/libm.so.6
echo "${path##*/}" "${path%/*}" "${path%%.*}" "${#path}" "${unset_name:-fallback}"
