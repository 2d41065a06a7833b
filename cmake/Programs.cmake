# Settings for the programs in this tree. None of them reaches a user of the library.

# Checks what the programs of `option` need. Each further argument is a prefix of the variables _FOUND and _MISSING.
# If something is missing, it turns the option off for this run, or fails if the user asked for those programs.
function(headrace_check_needs option programs)
  foreach(need IN LISTS ARGN)
    if(NOT ${option} OR ${need}_FOUND)
      continue()
    endif()
    if(NOT ${option} STREQUAL "AUTO")
      message(FATAL_ERROR "The ${programs} cannot be built. ${${need}_MISSING} Or turn off ${option}.")
    endif()
    message(STATUS "The ${programs} are left out. ${${need}_MISSING}")
    set(${option} OFF PARENT_SCOPE)
    return()
  endforeach()
endfunction()

if(HEADRACE_BUILD_TESTS)
  find_package(Catch2 QUIET)
  set(Catch2_MISSING "Catch2 is not available: install catch2.")
  find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
  set(Python3_MISSING "Python 3.10 or later is not available: install python3.")
endif()
if(HEADRACE_BUILD_BENCH)
  find_path(HEADRACE_CLI11_INCLUDE_DIR CLI/CLI.hpp)
  set(CLI11_FOUND ${HEADRACE_CLI11_INCLUDE_DIR})
  set(CLI11_MISSING "CLI11 is not available: install libcli11-dev.")
endif()
headrace_check_needs(HEADRACE_BUILD_TESTS tests Catch2 Python3 headrace_tcp headrace_auth)
headrace_check_needs(HEADRACE_BUILD_BENCH tools CLI11 headrace_tcp headrace_auth)
headrace_check_needs(HEADRACE_BUILD_EXAMPLES examples headrace_tcp)

set(CMAKE_CXX_EXTENSIONS OFF)

# Tools built without optimisation would print misleading figures.
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_program(HEADRACE_CCACHE ccache)
if(HEADRACE_CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  # Without the first setting, ccache passes over every file that uses a precompiled header. Without the second,
  # it runs the preprocessor once more for every file that it does not have. The third gives the compiler's heap huge
  # pages, which save Clang a tenth of its time.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros CCACHE_DEPEND=1
                                  GLIBC_TUNABLES=glibc.malloc.hugetlb=1 ${HEADRACE_CCACHE})
endif()

# Shows ccache relative paths for the parts of the library that the Python module links, and for any further targets.
# The tools, a wheel, and a wheel that pip builds from a copy elsewhere then have the same objects.
function(headrace_share_module_objects)
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    return()
  endif()
  get_filename_component(root ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/.. ABSOLUTE)
  set(parts channel engine feed auth tcp rdma fabric)
  list(TRANSFORM parts REPLACE ".+" "headrace_compiled_\\0_hidden")
  foreach(target IN LISTS parts ARGN)
    if(TARGET ${target})
      set_property(TARGET ${target} PROPERTY CXX_COMPILER_LAUNCHER
                   env CCACHE_BASEDIR=${root} ${CMAKE_CXX_COMPILER_LAUNCHER})
    endif()
  endforeach()
endfunction()

add_library(headrace_warnings INTERFACE)
target_compile_options(headrace_warnings INTERFACE -Wall -Wextra -Wconversion -Werror)

# Registers one class of a Python unittest file with CTest. PROGRAM_DIR tells it where the programs are. It
# counts as two tests, since the programs spin where other tests would sleep.
function(headrace_add_program_test file class)
  get_filename_component(suite ${file} NAME_WE)
  add_test(NAME ${suite}.${class} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/${file} ${class})
  set_tests_properties(${suite}.${class} PROPERTIES LABELS tools TIMEOUT 180 PROCESSORS 2
                       ENVIRONMENT PROGRAM_DIR=${CMAKE_CURRENT_BINARY_DIR})
endfunction()
