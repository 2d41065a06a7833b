# Compiles the manual's C++ samples as part of the build. The test samples.compiled names those that are left out.

file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
file(GLOB_RECURSE example_pages CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/README.md)
set(extractor ${CMAKE_CURRENT_SOURCE_DIR}/tests/samples.py)
set(samples ${CMAKE_CURRENT_BINARY_DIR}/samples)

add_library(manual_samples OBJECT ${samples}/whole.cpp ${samples}/fragments.cpp)
target_link_libraries(manual_samples PUBLIC headrace::feed headrace::separate headrace_warnings)
# A sample names its results for the reader, and need not use them.
target_compile_options(manual_samples PRIVATE -Wno-unused)
# The two units must not see each other's includes.
set_target_properties(manual_samples PROPERTIES UNITY_BUILD OFF)

set(missing "")
foreach(backend IN LISTS headrace_BACKENDS)
  if(headrace_${backend}_FOUND)
    target_link_libraries(manual_samples PUBLIC headrace::${backend})
  else()
    list(APPEND missing --missing ${backend} "${headrace_${backend}_MISSING}")
  endif()
endforeach()

add_custom_command(OUTPUT ${samples}/whole.cpp ${samples}/fragments.cpp ${samples}/report.txt
                   COMMAND Python3::Interpreter -B ${extractor} ${missing} ${samples} ${pages} ${example_pages}
                   DEPENDS ${extractor} ${pages} ${example_pages} VERBATIM)

add_test(NAME samples.compiled COMMAND ${CMAKE_COMMAND} -E cat ${samples}/report.txt)
set_tests_properties(samples.compiled PROPERTIES LABELS tools SKIP_REGULAR_EXPRESSION "SKIPPED: ")

headrace_add_program_test(tests/samples_test.py Samples)
set_property(TEST samples_test.Samples APPEND PROPERTY ENVIRONMENT CXX=${CMAKE_CXX_COMPILER})
