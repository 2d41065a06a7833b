# This selects the build of the library that the Python module also links.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
headrace_share_module_objects()

add_library(bench_common STATIC common/ends.cpp common/greeting.cpp common/link.cpp common/nodes.cpp common/pattern.cpp
                                common/progress.cpp common/report.cpp common/settings.cpp common/slots.cpp
                                common/tool.cpp common/traffic.cpp)
# Most of each file's compile time is the library's headers, which a unity build reads once.
set_target_properties(bench_common PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# These only parse a command line, and CLI11 is slow to optimise.
set_source_files_properties(common/settings.cpp feed/command.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                                                                            COMPILE_OPTIONS -O0)
target_include_directories(bench_common SYSTEM PRIVATE ${HEADRACE_CLI11_INCLUDE_DIR})
target_link_libraries(bench_common PUBLIC headrace::separate headrace::engine headrace_warnings PRIVATE headrace::tcp headrace::auth)
if(headrace_rdma_FOUND)
  target_link_libraries(bench_common PRIVATE headrace::rdma)
  target_compile_definitions(bench_common PRIVATE HEADRACE_TOOLS_RDMA)
endif()
if(headrace_dpdk_FOUND)
  target_link_libraries(bench_common PRIVATE headrace::dpdk)
  target_compile_definitions(bench_common PRIVATE HEADRACE_TOOLS_DPDK)
endif()
if(headrace_cuda_FOUND)
  target_sources(bench_common PRIVATE common/gpu.cpp)
  target_link_libraries(bench_common PRIVATE headrace::cuda)
else()
  target_sources(bench_common PRIVATE common/no_gpu.cpp)
endif()

add_executable(pingpong pingpong.cpp)
add_executable(throughput throughput.cpp)
add_executable(footprint footprint.cpp common/allocations.cpp)
add_executable(doctor doctor.cpp common/checks.cpp)
set_target_properties(doctor PROPERTIES UNITY_BUILD ON)
target_compile_options(doctor PRIVATE -O0) # it times nothing
foreach(tool pingpong throughput footprint doctor)
  target_link_libraries(${tool} PRIVATE bench_common)
endforeach()

add_executable(flows flows.cpp)
target_link_libraries(flows PRIVATE bench_common)

add_executable(incast EXCLUDE_FROM_ALL incast.cpp ${PROJECT_SOURCE_DIR}/tests/support/bytes.cpp)
set_target_properties(incast PROPERTIES UNITY_BUILD ON)
target_include_directories(incast PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(incast PRIVATE headrace::headrace headrace_warnings)

add_executable(fan_in EXCLUDE_FROM_ALL fan_in.cpp)
target_link_libraries(fan_in PRIVATE headrace::tcp headrace::separate headrace_warnings)

add_executable(delay_line EXCLUDE_FROM_ALL delay_line.cpp)
target_compile_features(delay_line PRIVATE cxx_std_20)
target_link_libraries(delay_line PRIVATE headrace_warnings)

add_executable(scaling EXCLUDE_FROM_ALL scaling.cpp)
target_link_libraries(scaling PRIVATE headrace::tcp headrace::separate headrace_warnings)

if(headrace_rdma_FOUND)
  if(NOT TARGET soft_verbs)
    add_subdirectory(../tests/verbs ../tests/verbs EXCLUDE_FROM_ALL)
  endif()
  add_executable(rdma_cost EXCLUDE_FROM_ALL rdma_cost.cpp)
  target_include_directories(rdma_cost PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(rdma_cost PRIVATE headrace::rdma headrace::separate headrace_warnings)
  add_dependencies(rdma_cost soft_verbs)
endif()

add_executable(transfer EXCLUDE_FROM_ALL transfer/growth.cpp transfer/main.cpp transfer/threads.cpp)
set_target_properties(transfer PROPERTIES UNITY_BUILD ON)
target_link_libraries(transfer PRIVATE bench_common)

find_package(benchmark QUIET)
if(benchmark_FOUND)
  add_executable(micro EXCLUDE_FROM_ALL micro.cpp)
  target_link_libraries(micro PRIVATE headrace::headrace headrace_warnings benchmark::benchmark)
endif()

add_executable(limits limits.cpp)
target_compile_features(limits PRIVATE cxx_std_20)
target_link_libraries(limits PRIVATE headrace_warnings)

if(headrace_dpdk_FOUND)
  add_executable(memif_forwarder memif_forwarder.cpp)
  target_link_libraries(memif_forwarder PRIVATE headrace::dpdk headrace_warnings)
endif()

find_library(HEADRACE_ZMQ_LIBRARY zmq)
if(HEADRACE_ZMQ_LIBRARY)
  add_executable(zeromq_stream EXCLUDE_FROM_ALL zeromq_stream.cpp)
  target_compile_features(zeromq_stream PRIVATE cxx_std_20)
  target_link_libraries(zeromq_stream PRIVATE ${HEADRACE_ZMQ_LIBRARY} headrace_warnings)
endif()

# Only the UCX that ./dev bench names will do, since a distribution's is too old to be a fair peer.
if(ucx_DIR)
  find_package(ucx CONFIG QUIET NO_DEFAULT_PATH)
endif()
if(ucx_FOUND)
  add_executable(ucx_puts EXCLUDE_FROM_ALL ucx_puts.cpp)
  target_compile_features(ucx_puts PRIVATE cxx_std_20)
  target_link_libraries(ucx_puts PRIVATE ucx::ucp ucx::ucs headrace_warnings)
endif()

if(HEADRACE_BUILD_TESTS)
  add_executable(bench_parts_test tests/parts_test.cpp common/pattern.cpp)
  target_compile_features(bench_parts_test PRIVATE cxx_std_20)
  target_link_libraries(bench_parts_test PRIVATE headrace_warnings)
  add_test(NAME bench_parts_test COMMAND bench_parts_test)
  set_tests_properties(bench_parts_test PROPERTIES LABELS tools)

  foreach(class Output Payload Operations SeparateEnds Keys Rails Flows Failures Footprint)
    headrace_add_program_test(tests/tools_test.py ${class})
  endforeach()
  headrace_add_program_test(tests/doctor_test.py Doctor)
  headrace_add_program_test(tests/compare_test.py Comparison)
  set_property(TEST compare_test.Comparison APPEND PROPERTY ENVIRONMENT PYTHONPATH=${CMAKE_CURRENT_SOURCE_DIR})
  if(headrace_cuda_FOUND)
    headrace_add_program_test(tests/tools_test.py Cuda)
    set_property(TEST tools_test.Cuda doctor_test.Doctor APPEND PROPERTY ENVIRONMENT STAND_IN_DIR=$<TARGET_FILE_DIR:cuda_stand_in>)
  else()
    headrace_add_program_test(tests/tools_test.py CudaNotBuilt)
  endif()

  set(dpdk_classes NotBuilt)
  if(headrace_dpdk_FOUND)
    set(dpdk_classes Memif Bridge)
  endif()
  foreach(class IN LISTS dpdk_classes)
    headrace_add_program_test(tests/dpdk_test.py ${class})
    set_property(TEST dpdk_test.${class} APPEND PROPERTY ENVIRONMENT PYTHONPATH=${CMAKE_CURRENT_SOURCE_DIR})
    set_tests_properties(dpdk_test.${class} PROPERTIES LABELS "tools;dpdk" SKIP_RETURN_CODE 77)
  endforeach()
endif()

set(feed_plain_sources feed/command.cpp feed/meters.cpp feed/process.cpp)
add_executable(feed_bench ${feed_plain_sources} feed/dedup.cpp feed/fans.cpp feed/faults.cpp feed/findings.cpp
                          feed/main.cpp feed/pacing.cpp feed/rate.cpp feed/sides.cpp feed/workloads.cpp)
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
