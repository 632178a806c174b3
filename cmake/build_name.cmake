# Writes OUTPUT, which defines `name_of_build` from VERSION and the contents of SOURCES. See comm/bootstrap/build.hpp.

set(hashes)
foreach(source IN LISTS SOURCES)
  file(SHA256 "${source}" hash)
  string(APPEND hashes ${hash})
endforeach()
string(SHA256 hash "${hashes}")
string(SUBSTRING ${hash} 0 12 hash)
file(WRITE "${OUTPUT}" "#include \"comm/bootstrap/build.hpp\"

std::string_view tileweft::detail::comm::name_of_build() { return \"${VERSION}+${hash}\"; }
")
