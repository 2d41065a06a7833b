find_package(Catch2 REQUIRED)
find_package(Threads REQUIRED)

add_custom_target(tests)

# Most of a file's compile time goes on the library's and Catch2's headers, so files are compiled in groups.
# Names in unnamed namespaces must therefore differ, and for the linter, across all the tests.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 9)

# ctest hides the output of a test that it shows as skipped, and the reason is in there. Only the newest log
# is this run's: it has a temporary name until ctest ends, and lies beside the last run's.
file(WRITE ${CMAKE_BINARY_DIR}/CTestCustom.cmake
     [[set(CTEST_CUSTOM_POST_TEST
           "sh -c \"ls -t Testing/Temporary/LastTest.log* | head -n 1 | xargs -r sed -n /^SKIPPED/p\"")]])

add_library(test_options INTERFACE)
target_include_directories(test_options INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_options INTERFACE headrace::headrace headrace::tcp headrace::auth headrace_warnings
                                             Catch2::Catch2 Threads::Threads)
target_compile_definitions(test_options INTERFACE HEADRACE_CATCH_MAJOR=${Catch2_VERSION_MAJOR})
# Tests are built far more often than they are debugged, and none of them asserts a speed.
set(HEADRACE_TEST_OPTIMISATION -O1 CACHE STRING "Under a sanitizer, optimising takes longer than it saves")
target_compile_options(test_options INTERFACE ${HEADRACE_TEST_OPTIMISATION} -g1)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
target_link_libraries(test_support PUBLIC test_options)
set_source_files_properties(support/main.cpp support/runner.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# This file holds all of Catch2 2, which takes minutes to optimise under a sanitizer.
set_source_files_properties(support/runner.cpp PROPERTIES COMPILE_OPTIONS -O0)
# Every payload is filled and checked here.
set_source_files_properties(support/bytes.cpp PROPERTIES COMPILE_OPTIONS -O2 SKIP_UNITY_BUILD_INCLUSION ON)

# Makes each source file one ctest test, <prefix>.<file name>, that runs the cases written in that file.
function(headrace_add_topics executable prefix)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "SOURCES;LABELS;ENVIRONMENT")
  foreach(source IN LISTS arg_SOURCES)
    get_filename_component(topic ${source} NAME_WE)
    add_test(NAME ${prefix}.${topic} COMMAND ${executable} --filenames-as-tags "[#${topic}]")
    set_tests_properties(${prefix}.${topic} PROPERTIES TIMEOUT 120 LABELS "${arg_LABELS}" SKIP_RETURN_CODE 77
                                                       FAIL_REGULAR_EXPRESSION "No test cases matched"
                                                       ENVIRONMENT "${arg_ENVIRONMENT}")
  endforeach()
  add_dependencies(tests ${executable})
endfunction()

# Builds the files of one folder into an executable. Further arguments are its ctest labels.
function(headrace_add_folder executable folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(sources)
    add_executable(${executable} ${sources})
    target_link_libraries(${executable} PRIVATE test_support)
    headrace_add_topics(${executable} ${folder} SOURCES ${sources} LABELS ${ARGN})
  endif()
endfunction()

# A suite sees a back end only as an hr::AnyNode, so it is compiled once however many back ends run it.
function(headrace_add_suite name folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(suite_${name} OBJECT ${sources})
  target_link_libraries(suite_${name} PUBLIC test_support)
endfunction()

# Runs the contracts, and the further suites named, on backends/<name>.cpp.
function(headrace_add_backend name)
  add_executable(conformance_${name} backends/${name}.cpp)
  target_link_libraries(conformance_${name} PRIVATE backend_harness)
  foreach(suite IN ITEMS contracts ${ARGN})
    target_link_libraries(conformance_${name} PRIVATE suite_${suite})
    get_target_property(sources suite_${suite} SOURCES)
    headrace_add_topics(conformance_${name} ${name} SOURCES ${sources} LABELS conformance)
  endforeach()
endfunction()

# Runs the contracts of a back end, and the further suites named, again with buffers of the stand-in GPU.
function(headrace_add_cuda_run name)
  if(headrace_cuda_FOUND)
    add_dependencies(conformance_${name} cuda_stand_in)
    foreach(suite IN ITEMS contracts ${ARGN})
      get_target_property(sources suite_${suite} SOURCES)
      headrace_add_topics(conformance_${name} cuda_${name} SOURCES ${sources} LABELS cuda
                          ENVIRONMENT HEADRACE_TEST_MEMORY=cuda ${on_stand_in})
    endforeach()
  endif()
endfunction()

set(on_stand_in LD_LIBRARY_PATH=${CMAKE_BINARY_DIR}/tests/cuda/stand-in)
add_subdirectory(cuda)

add_library(backend_harness OBJECT conformance/harness/main.cpp conformance/harness/allocations.cpp)
target_link_libraries(backend_harness PUBLIC cuda_access INTERFACE $<TARGET_OBJECTS:cuda_access>)

headrace_add_suite(contracts conformance)
headrace_add_suite(stream conformance/stream) # for payload that a TCP relay can hold or cut
headrace_add_suite(huge conformance/huge) # takes seconds: once for each kind of transport

headrace_add_backend(tcp_io_uring stream huge)
headrace_add_backend(tcp_epoll stream)
headrace_add_backend(tcp_zero_copy stream)
headrace_add_backend(tcp_two_rails)
headrace_add_backend(shm huge)
headrace_add_backend(shm_tcp)
headrace_add_cuda_run(tcp_io_uring stream)
headrace_add_cuda_run(tcp_two_rails)
headrace_add_cuda_run(shm)
add_subdirectory(rdma)
add_subdirectory(soak)

headrace_add_program_test(layers_test.py Layers)

headrace_add_folder(unit_tests unit unit)
headrace_add_folder(memory_tests memory memory)
headrace_add_folder(system_tests system system)
headrace_add_folder(thread_tests threads threads)
target_sources(thread_tests PRIVATE threads/harness/suppressions.cpp)
headrace_add_folder(packet_tests packet packet)
headrace_add_folder(plan_tests plan plan)
headrace_add_folder(sim_tests sim sim)
target_sources(sim_tests PRIVATE sim/harness/traffic.cpp sim/harness/transport.cpp sim/harness/world.cpp)

# One translation unit, since the feed's headers take most of its time. ThreadSanitizer runs only threads.cpp.
file(GLOB feed_sources CONFIGURE_DEPENDS feed/*.cpp)
list(FILTER feed_sources EXCLUDE REGEX "/threads\\.cpp$")
set(feed_has_gpu ${headrace_cuda_FOUND})
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=thread")
  set(feed_sources "")
  set(feed_has_gpu FALSE)
endif()
if(NOT headrace_dlpack_FOUND)
  list(FILTER feed_sources EXCLUDE REGEX "/dlpack\\.cpp$")
endif()
list(FILTER feed_sources EXCLUDE REGEX "/gpu\\.cpp$")
add_executable(feed_tests ${feed_sources} feed/threads.cpp threads/harness/suppressions.cpp)
set_target_properties(feed_tests PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(feed_tests PRIVATE test_support headrace::feed $<TARGET_NAME_IF_EXISTS:headrace::dlpack>)
headrace_add_topics(feed_tests feed SOURCES ${feed_sources} LABELS feed)
headrace_add_topics(feed_tests feed SOURCES feed/threads.cpp LABELS feed threads)
if(feed_has_gpu)
  target_sources(feed_tests PRIVATE feed/gpu.cpp)
  target_link_libraries(feed_tests PRIVATE cuda_access cuda_cases)
  add_dependencies(feed_tests cuda_stand_in)
  headrace_add_topics(feed_tests feed SOURCES feed/gpu.cpp LABELS feed cuda ENVIRONMENT ${on_stand_in})
endif()

add_subdirectory(dpdk)

# Nearly every file starts with the same headers, and parsing them is a third of its time.
file(CONFIGURE OUTPUT test_headers.cpp CONTENT "")
add_library(test_headers OBJECT ${CMAKE_CURRENT_BINARY_DIR}/test_headers.cpp)
# A cached header must not be refused for the age of its sources.
target_compile_options(test_options INTERFACE "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
target_link_libraries(test_headers PRIVATE test_options)
target_precompile_headers(test_headers PRIVATE <headrace/headrace.hpp> support/catch.hpp)
set_source_files_properties(support/runner.cpp support/bytes.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
foreach(folder . cuda rdma dpdk)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  list(REMOVE_ITEM targets tests test_options test_headers dpdk_plugin)
  foreach(target IN LISTS targets)
    target_precompile_headers(${target} REUSE_FROM test_headers)
  endforeach()
endforeach()
