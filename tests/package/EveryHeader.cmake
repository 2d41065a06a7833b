# Lists the library's `headers`, and writes every_header.hpp, which includes them all.
set(include_dir ${PROJECT_SOURCE_DIR}/include)
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${include_dir} ${include_dir}/*.hpp)
foreach(backend IN LISTS headrace_BACKENDS)
  if(NOT headrace_${backend}_FOUND)
    list(FILTER headers EXCLUDE REGEX "/${backend}[./]")
  endif()
endforeach()

function(headrace_write_includer file)
  list(TRANSFORM ARGN REPLACE ".+" "#include <\\0>\n" OUTPUT_VARIABLE lines)
  string(CONCAT text ${lines})
  file(CONFIGURE OUTPUT ${file} CONTENT "${text}")
endfunction()

headrace_write_includer(every_header.hpp ${headers})
