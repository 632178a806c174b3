# Doxygen reads each header through this filter, so that the headers need no markup. It makes the header a group, which
# gets a page of its own, and makes the unindented `//` comments that page's introduction.
FNR == 1 {
  header = FILENAME
  sub(/.*include\//, "", header)
  group = header
  gsub(/[^a-z0-9]/, "_", group)
  print "/// \\addtogroup headers C++ headers\n\n/// \\defgroup " group " " header "\n/// \\ingroup headers\n"
}
/^\/\/ / && !/NOLINT/ { introduction = introduction (FNR == last + 1 ? "\n" : "\n\n") substr($0, 4); last = FNR }
/^}  \/\/ namespace tileweft/ { print "/// @}" }
{ print }
/^namespace tileweft.*[{]$/ { print "/// \\addtogroup " group "\n/// @{" }
END { if (introduction) print "/** \\addtogroup " group "\n\\details" introduction "\n*/" }
