# These stand for a user of the headers alone, so they have every back end and no assertions.
add_library(header_options INTERFACE)
target_link_libraries(header_options INTERFACE headrace::headrace headrace_warnings)
foreach(backend IN LISTS headrace_BACKENDS)
  target_link_libraries(header_options INTERFACE $<TARGET_NAME_IF_EXISTS:headrace::${backend}>)
endforeach()

# GCC gives some warnings only when it optimises. The program is one of the RDMA tests, since only their guest has
# a device for every transport.
add_executable(header_only EXCLUDE_FROM_ALL header_only.cpp)
target_include_directories(header_only PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(header_only PRIVATE -O2)
target_link_libraries(header_only PRIVATE header_options)

include(EveryHeader.cmake)

# For the toolchains of tests/toolchains: every header and back end in one file, and a run that needs no device.
if(HEADRACE_PREFIX)
  foreach(program brief brief_optimised)
    add_executable(${program} EXCLUDE_FROM_ALL header_only.cpp)
    target_include_directories(${program} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
    target_link_libraries(${program} PRIVATE header_options)
    add_test(NAME ${program} COMMAND ${program} --no-devices)
  endforeach()
  target_compile_options(brief_optimised PRIVATE -O2)

  # Most of that file's time goes on making code, so this only checks it.
  add_library(headers OBJECT EXCLUDE_FROM_ALL header_only.cpp)
  target_include_directories(headers PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(headers PRIVATE header_options)
  target_compile_options(headers PRIVATE -fsyntax-only)
endif()

option(HEADRACE_TEST_PACKAGE "Test the headers and the CMake package as an outside user would meet them" ON)
if(NOT HEADRACE_TEST_PACKAGE)
  return()
endif()

include(EachHeader.cmake)

set(scenarios install find_package add_subdirectory fetch_content without_liburing separate separate_by_hand
              dpdk_with_log_library)
if(headrace_cuda_FOUND AND headrace_dlpack_FOUND)
  list(APPEND scenarios cuda_and_dlpack)
endif()
foreach(scenario IN LISTS scenarios)
  add_test(NAME package.${scenario}
           COMMAND ${CMAKE_COMMAND} -DSCENARIO=${scenario} -DSOURCE_DIR=${PROJECT_SOURCE_DIR}
                   -DWORK_DIR=${CMAKE_CURRENT_BINARY_DIR}/${scenario} -DGENERATOR=${CMAKE_GENERATOR}
                   -DCOMPILER=${CMAKE_CXX_COMPILER} "-DLAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER}"
                   -DBOOST_DIR=${Boost_DIR} -DCUDA_INCLUDE_DIR=${HEADRACE_CUDA_INCLUDE_DIR}
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/scenarios.cmake)
  set_tests_properties(package.${scenario} PROPERTIES LABELS package TIMEOUT 600)
endforeach()
# The longest tests start first, so that the others fill in beside them.
set_tests_properties(package.separate package.separate_by_hand PROPERTIES COST 50)
