option(HEADRACE_TEST_PACKAGE "Test the headers and the CMake package as an outside user would meet them" ON)
if(NOT HEADRACE_TEST_PACKAGE)
  return()
endif()

# Each header must compile with nothing before it but what it includes anyway. One more file includes them
# all, so a definition that lacks `inline` fails the link.
set(include_dir ${PROJECT_SOURCE_DIR}/include)
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${include_dir} ${include_dir}/*.hpp)
add_executable(every_header)
foreach(backend IN LISTS headrace_BACKENDS)
  if(headrace_${backend}_FOUND)
    target_link_libraries(every_header PRIVATE headrace::${backend})
  else()
    list(FILTER headers EXCLUDE REGEX "/${backend}[./]")
  endif()
endforeach()

function(headrace_add_includer name)
  list(TRANSFORM ARGN REPLACE ".+" "#include <\\0>\n" OUTPUT_VARIABLE lines)
  string(CONCAT text ${lines})
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT "${text}")
  target_sources(every_header PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
endfunction()

# below_<header> lists the library's headers that it includes, directly or not.
foreach(header IN LISTS headers)
  file(STRINGS ${include_dir}/${header} lines REGEX "^#include \"headrace/")
  string(REGEX MATCHALL "headrace/[^\"]+" direct_${header} "${lines}")
endforeach()
set(unplaced "")
foreach(header IN LISTS headers)
  set(below "")
  set(next ${direct_${header}})
  while(next)
    list(POP_FRONT next found)
    list(APPEND below ${found})
    list(APPEND next ${direct_${found}})
    list(REMOVE_ITEM next ${below})
  endwhile()
  set(below_${header} ${below})
  list(LENGTH below count)
  list(APPEND unplaced ${count}:${header})
endforeach()
list(SORT unplaced COMPARE NATURAL ORDER DESCENDING)
list(TRANSFORM unplaced REPLACE "^.*:" "")

# So one file can check a whole chain of headers, each of which includes the one before it. Templates are
# instantiated at the end of the file, so a public header is always the last of its chain.
while(unplaced)
  list(POP_FRONT unplaced last)
  set(chain ${last})
  foreach(header IN LISTS unplaced)
    list(GET chain 0 first)
    if(header IN_LIST below_${first} AND NOT header MATCHES "^headrace/(transport/)?[^/]+$")
      list(PREPEND chain ${header})
    endif()
  endforeach()
  list(REMOVE_ITEM unplaced ${chain})
  headrace_add_includer(chains/${last} ${chain})
endwhile()

headrace_add_includer(together ${headers})
file(CONFIGURE OUTPUT main.cpp CONTENT "int main() {}\n")
target_sources(every_header PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/main.cpp)
target_compile_options(every_header PRIVATE -O0)
target_link_libraries(every_header PRIVATE headrace::headrace headrace_warnings)

set(scenarios find_package add_subdirectory fetch_content without_liburing separate)
if(headrace_cuda_FOUND AND headrace_dlpack_FOUND)
  list(APPEND scenarios cuda_and_dlpack)
endif()
foreach(scenario IN LISTS scenarios)
  add_test(NAME package.${scenario}
           COMMAND ${CMAKE_COMMAND} -DSCENARIO=${scenario} -DSOURCE_DIR=${PROJECT_SOURCE_DIR}
                   -DWORK_DIR=${CMAKE_CURRENT_BINARY_DIR}/${scenario} -DGENERATOR=${CMAKE_GENERATOR}
                   -DCOMPILER=${CMAKE_CXX_COMPILER} "-DLAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER}"
                   -DCUDA_INCLUDE_DIR=${HEADRACE_CUDA_INCLUDE_DIR}
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/scenarios.cmake)
  set_tests_properties(package.${scenario} PROPERTIES LABELS package TIMEOUT 300)
endforeach()
