find_path(HEADRACE_CLI11_INCLUDE_DIR CLI/CLI.hpp)
if(NOT HEADRACE_CLI11_INCLUDE_DIR)
  message(FATAL_ERROR "The tools need CLI11: install libcli11-dev, or turn off HEADRACE_BUILD_BENCH.")
endif()

add_library(bench_common STATIC common/ends.cpp common/nodes.cpp common/pattern.cpp common/report.cpp
                                common/progress.cpp common/settings.cpp common/tool.cpp common/traffic.cpp)
# Most of each file's compile time is the library's headers, which a unity build reads once.
set_target_properties(bench_common PROPERTIES UNITY_BUILD ON)
set_source_files_properties(common/settings.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(bench_common SYSTEM PRIVATE ${HEADRACE_CLI11_INCLUDE_DIR})
target_link_libraries(bench_common PUBLIC headrace::headrace headrace_warnings PRIVATE headrace::tcp)
if(headrace_rdma_FOUND)
  target_link_libraries(bench_common PRIVATE headrace::rdma)
  target_compile_definitions(bench_common PRIVATE HEADRACE_TOOLS_RDMA)
endif()

add_executable(pingpong pingpong.cpp)
add_executable(throughput throughput.cpp)
add_executable(footprint footprint.cpp common/allocations.cpp)
foreach(tool pingpong throughput footprint)
  target_link_libraries(${tool} PRIVATE bench_common)
endforeach()

add_executable(flows flows.cpp)
target_link_libraries(flows PRIVATE bench_common)

find_package(benchmark QUIET)
if(benchmark_FOUND)
  add_executable(micro micro.cpp)
  target_link_libraries(micro PRIVATE headrace::headrace headrace_warnings benchmark::benchmark)
endif()

find_library(HEADRACE_ZMQ_LIBRARY zmq)
if(HEADRACE_ZMQ_LIBRARY)
  add_executable(zeromq_stream EXCLUDE_FROM_ALL zeromq_stream.cpp)
  target_compile_features(zeromq_stream PRIVATE cxx_std_20)
  target_link_libraries(zeromq_stream PRIVATE ${HEADRACE_ZMQ_LIBRARY} headrace_warnings)
endif()

if(HEADRACE_BUILD_TESTS)
  add_executable(bench_parts_test tests/parts_test.cpp common/pattern.cpp)
  target_compile_features(bench_parts_test PRIVATE cxx_std_20)
  target_link_libraries(bench_parts_test PRIVATE headrace_warnings)
  add_test(NAME bench_parts_test COMMAND bench_parts_test)
  set_tests_properties(bench_parts_test PROPERTIES LABELS tools)

  foreach(class Output Payload SeparateEnds Rails Flows Failures Footprint)
    headrace_add_program_test(tests/tools_test.py ${class})
  endforeach()
endif()

set(feed_plain_sources feed/command.cpp feed/meters.cpp feed/process.cpp)
add_executable(feed_bench ${feed_plain_sources} feed/dedup.cpp feed/fans.cpp feed/faults.cpp feed/findings.cpp
                          feed/main.cpp feed/rate.cpp feed/sides.cpp feed/workloads.cpp)
set_target_properties(feed_bench PROPERTIES OUTPUT_NAME feed UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# These read none of the library's headers, and <linux/tcp.h> would clash with them.
set_source_files_properties(${feed_plain_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(feed_bench SYSTEM PRIVATE ${HEADRACE_CLI11_INCLUDE_DIR})
target_link_libraries(feed_bench PRIVATE bench_common)

if(HEADRACE_BUILD_TESTS)
  foreach(class Rate Scenarios Failures)
    headrace_add_program_test(tests/feed_test.py ${class})
  endforeach()
endif()
