# Settings for the programs in this tree. None of them reaches a user of the library.

set(needed tcp)
if(HEADRACE_BUILD_TESTS OR HEADRACE_BUILD_BENCH)
  list(APPEND needed auth)
endif()
foreach(backend IN LISTS needed)
  if(NOT headrace_${backend}_FOUND)
    message(FATAL_ERROR "${headrace_${backend}_MISSING} The tests, tools and examples need it; for the library "
                        "alone, turn off HEADRACE_BUILD_TESTS, HEADRACE_BUILD_BENCH and HEADRACE_BUILD_EXAMPLES.")
  endif()
endforeach()

set(CMAKE_CXX_EXTENSIONS OFF)

# Tools built without optimisation would print misleading figures.
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_program(HEADRACE_CCACHE ccache)
if(HEADRACE_CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  # Without this, ccache passes over every file that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_SLOPPINESS=pch_defines,time_macros ${HEADRACE_CCACHE})
endif()

add_library(headrace_warnings INTERFACE)
target_compile_options(headrace_warnings INTERFACE -Wall -Wextra -Wconversion -Werror)

# Registers one class of a Python unittest file with CTest. PROGRAM_DIR tells it where the programs are.
function(headrace_add_program_test file class)
  find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
  get_filename_component(suite ${file} NAME_WE)
  add_test(NAME ${suite}.${class} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/${file} ${class})
  set_tests_properties(${suite}.${class} PROPERTIES LABELS tools TIMEOUT 180
                       ENVIRONMENT PROGRAM_DIR=${CMAKE_CURRENT_BINARY_DIR})
endfunction()
