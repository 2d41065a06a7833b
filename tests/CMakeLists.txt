add_custom_target(tests)
# The programs of the tests that have the label `guest`.
add_custom_target(guest_tests)

# Most of a file's compile time goes on the library's and Catch2's headers, so a target's files are compiled as one.
# Names in unnamed namespaces must therefore differ, and for the linter, across all the tests.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# ctest hides the output of a test that it shows as skipped, and the reason is in there. Only the newest log
# is this run's: it has a temporary name until ctest ends, and lies beside the last run's.
file(WRITE ${CMAKE_BINARY_DIR}/CTestCustom.cmake
     [[set(CTEST_CUSTOM_POST_TEST
           "sh -c \"ls -t Testing/Temporary/LastTest.log* | head -n 1 | xargs -r sed -n /^SKIPPED/p\"")]])

# The tests and the soak link their own copy of the library, which has the assertions.
set(HEADRACE_TEST_OPTIMISATION -O1 CACHE STRING "For the tests' copy of the library, and the tests that compute")
add_library(test_library_options INTERFACE)
target_compile_definitions(test_library_options INTERFACE HEADRACE_ASSERTIONS)
target_compile_options(test_library_options INTERFACE ${HEADRACE_TEST_OPTIMISATION} -g1)
target_link_libraries(test_library_options INTERFACE headrace_warnings)
_headrace_add_library(test_library ${PROJECT_SOURCE_DIR}/include test_library_options)

add_library(test_options INTERFACE)
target_include_directories(test_options INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_options INTERFACE headrace::headrace headrace::tcp headrace::auth headrace_warnings
                                             Catch2::Catch2)
target_compile_definitions(test_options INTERFACE HEADRACE_ASSERTIONS HEADRACE_CATCH_MAJOR=${Catch2_VERSION_MAJOR})
# Optimising a test's own code takes far longer than it saves, unless the target sets the property OPTIMISED.
target_compile_options(test_options INTERFACE -g1
                       $<IF:$<BOOL:$<TARGET_PROPERTY:OPTIMISED>>,${HEADRACE_TEST_OPTIMISATION},-O0>)
# The default linker takes more than twice as long.
include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=gold HEADRACE_HAS_GOLD)
target_link_options(test_options INTERFACE $<$<BOOL:${HEADRACE_HAS_GOLD}>:-fuse-ld=gold>)

# A test sees only declarations. One that reaches inside includes a private header, or support/internals.hpp.
file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
target_link_libraries(test_support PUBLIC test_options test_library)
set_source_files_properties(support/main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# These are Catch2 and Boost's JSON parser, which a sanitizer makes several times slower to compile and to run.
set_source_files_properties(support/runner.cpp support/trace.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all
                                                                            SKIP_UNITY_BUILD_INCLUSION ON)
# Every payload is filled and checked here.
set_source_files_properties(support/bytes.cpp PROPERTIES COMPILE_OPTIONS -O2 SKIP_UNITY_BUILD_INCLUSION ON)

# Makes each source file one ctest test, <prefix>.<file name>, that runs the cases written in that file.
function(headrace_add_topics executable prefix)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "SOURCES;LABELS;ENVIRONMENT")
  foreach(source IN LISTS arg_SOURCES)
    get_filename_component(topic ${source} NAME_WE)
    add_test(NAME ${prefix}.${topic} COMMAND ${executable} --filenames-as-tags "[#${topic}]")
    set_tests_properties(${prefix}.${topic} PROPERTIES TIMEOUT 300 LABELS "${arg_LABELS}" SKIP_RETURN_CODE 77
                                                       FAIL_REGULAR_EXPRESSION "No test cases matched"
                                                       ENVIRONMENT "${arg_ENVIRONMENT}")
    # ./dev runs two tests on each core, since most of them wait. These never do.
    if(prefix MATCHES "^(packet|plan|sim)$")
      set_tests_properties(${prefix}.${topic} PROPERTIES PROCESSORS 2)
    endif()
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
target_link_libraries(backend_harness PUBLIC cuda_access $<TARGET_OBJECTS:cuda_access>)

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
add_subdirectory(fabric)
add_subdirectory(soak)
add_subdirectory(modules)

headrace_add_program_test(layers_test.py Layers)

headrace_add_folder(unit_tests unit unit)
target_link_libraries(unit_tests PRIVATE module_old_abi)
headrace_add_folder(memory_tests memory memory)
headrace_add_folder(system_tests system system)
headrace_add_folder(thread_tests threads threads)
target_sources(thread_tests PRIVATE threads/harness/suppressions.cpp)
headrace_add_folder(packet_tests packet packet)
headrace_add_folder(plan_tests plan plan)
headrace_add_folder(sim_tests sim sim)
target_sources(sim_tests PRIVATE sim/harness/traffic.cpp sim/harness/transport.cpp sim/harness/world.cpp)
set_target_properties(packet_tests sim_tests PROPERTIES OPTIMISED ON)
headrace_add_folder(trace_tests trace trace)

# ThreadSanitizer runs only threads.cpp.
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
target_link_libraries(test_headers PUBLIC test_options test_library)
target_precompile_headers(test_headers PRIVATE <headrace/headrace.hpp> support/catch.hpp)
set_source_files_properties(support/runner.cpp support/trace.cpp support/bytes.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
foreach(folder . cuda rdma fabric dpdk)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  list(FILTER targets EXCLUDE REGEX "^(tests|guest_tests|test_options|test_headers|test_library.*|dpdk_plugin)$")
  foreach(target IN LISTS targets)
    get_target_property(optimised ${target} OPTIMISED)
    if(NOT optimised OR HEADRACE_TEST_OPTIMISATION STREQUAL "-O0")
      target_precompile_headers(${target} REUSE_FROM test_headers)
    endif()
  endforeach()
endforeach()
