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
