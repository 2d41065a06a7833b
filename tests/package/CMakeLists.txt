option(HEADRACE_TEST_PACKAGE "Test the headers and the CMake package as an outside user would meet them" ON)
if(NOT HEADRACE_TEST_PACKAGE)
  return()
endif()

# Each header gets a translation unit of its own, and one more includes them all. So each must compile
# alone, and a definition that lacks `inline` fails the link.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/include
     ${PROJECT_SOURCE_DIR}/include/*.hpp)
add_executable(every_header)
foreach(backend IN LISTS headrace_BACKENDS)
  if(headrace_${backend}_FOUND)
    target_link_libraries(every_header PRIVATE headrace::${backend})
  else()
    list(FILTER headers EXCLUDE REGEX "/${backend}[./]")
  endif()
endforeach()

set(includes "")
foreach(header IN LISTS headers)
  file(CONFIGURE OUTPUT alone/${header}.cpp CONTENT "#include <${header}>\n")
  target_sources(every_header PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/alone/${header}.cpp)
  string(APPEND includes "#include <${header}>\n")
endforeach()
file(CONFIGURE OUTPUT together.cpp CONTENT "${includes}\nint main() {}\n")
target_sources(every_header PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/together.cpp)
target_compile_options(every_header PRIVATE -O0)
target_link_libraries(every_header PRIVATE headrace::headrace headrace_warnings)

foreach(scenario find_package add_subdirectory fetch_content without_liburing)
  add_test(NAME package.${scenario}
           COMMAND ${CMAKE_COMMAND} -DSCENARIO=${scenario} -DSOURCE_DIR=${PROJECT_SOURCE_DIR}
                   -DWORK_DIR=${CMAKE_CURRENT_BINARY_DIR}/${scenario} -DGENERATOR=${CMAKE_GENERATOR}
                   -DCOMPILER=${CMAKE_CXX_COMPILER} -P ${CMAKE_CURRENT_SOURCE_DIR}/scenarios.cmake)
  set_tests_properties(package.${scenario} PROPERTIES LABELS package TIMEOUT 300)
endforeach()
