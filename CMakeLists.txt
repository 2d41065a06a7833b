cmake_minimum_required(VERSION 3.22)
project(headrace VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Header-only transfers that place payload at its final address")

# AUTO builds them if their dependencies are present. With ON, a missing dependency is an error.
if(PROJECT_IS_TOP_LEVEL)
  set(programs AUTO)
else()
  set(programs OFF)
endif()
set(HEADRACE_BUILD_TESTS ${programs} CACHE STRING "Build the tests: ON, OFF or AUTO")
set(HEADRACE_BUILD_BENCH ${programs} CACHE STRING "Build pingpong, throughput and the other tools: ON, OFF or AUTO")
set(HEADRACE_BUILD_EXAMPLES ${programs} CACHE STRING "Build the examples: ON, OFF or AUTO")
option(HEADRACE_INSTALL "Install the headers and the CMake package" ${PROJECT_IS_TOP_LEVEL})

include(GNUInstallDirs)

find_package(Threads REQUIRED)
find_package(Boost 1.74 CONFIG QUIET)
if(NOT Boost_FOUND)
  message(FATAL_ERROR "headrace needs the headers of Boost 1.74 or later: install libboost-dev, or set Boost_DIR")
endif()

add_library(headrace INTERFACE)
add_library(headrace::headrace ALIAS headrace)
target_include_directories(headrace INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                              $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(headrace INTERFACE cxx_std_20)
target_link_libraries(headrace INTERFACE Boost::headers Threads::Threads ${CMAKE_DL_LIBS})

# These need nothing more; the name says what a program uses.
foreach(part IN ITEMS engine feed)
  add_library(headrace_${part} INTERFACE)
  add_library(headrace::${part} ALIAS headrace_${part})
  set_target_properties(headrace_${part} PROPERTIES EXPORT_NAME ${part})
  target_link_libraries(headrace_${part} INTERFACE headrace::headrace)
endforeach()

# Links the compiled library, which every build makes for itself and which is therefore never exported. A build that
# imports this target without the package lacks that library, and compiles separate.cpp into each target instead.
add_library(headrace_separate INTERFACE)
add_library(headrace::separate ALIAS headrace_separate)
set_target_properties(headrace_separate PROPERTIES EXPORT_NAME separate)
target_link_libraries(headrace_separate INTERFACE headrace::headrace $<TARGET_NAME_IF_EXISTS:headrace_compiled>)
target_compile_definitions(headrace_separate INTERFACE HEADRACE_SEPARATE_COMPILATION)
set(no_library "$<NOT:$<TARGET_EXISTS:headrace_compiled>>")
target_sources(headrace_separate INTERFACE
               $<${no_library}:$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include/headrace/separate.cpp>>
               $<${no_library}:$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/headrace/separate.cpp>>)

include(cmake/headraceBackends.cmake)
foreach(backend IN LISTS headrace_BACKENDS)
  if(NOT headrace_${backend}_FOUND)
    message(STATUS "${headrace_${backend}_MISSING}")
  endif()
endforeach()

if(HEADRACE_INSTALL)
  include(cmake/Install.cmake)
endif()

if(HEADRACE_BUILD_TESTS OR HEADRACE_BUILD_BENCH OR HEADRACE_BUILD_EXAMPLES)
  include(cmake/Programs.cmake)
endif()
include(cmake/headraceSeparate.cmake)
_headrace_add_library(headrace_compiled ${PROJECT_SOURCE_DIR}/include $<TARGET_NAME_IF_EXISTS:headrace_warnings>)

# The folders that have the slowest files come first, so that no core is idle at the end of a build.
if(HEADRACE_BUILD_TESTS)
  enable_testing()
endif()
if(HEADRACE_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(HEADRACE_BUILD_TESTS)
  add_subdirectory(tests/package)
  add_subdirectory(tests)
endif()
if(HEADRACE_BUILD_BENCH)
  add_subdirectory(bench)
  add_subdirectory(bench/qualification)
endif()
