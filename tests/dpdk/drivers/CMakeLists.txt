# The linker puts stand_in.cpp's functions in place of these calls of DPDK's.
add_executable(dpdk_driver_tests quirks.cpp stand_in.cpp)
target_link_libraries(dpdk_driver_tests PRIVATE test_support headrace::dpdk)
foreach(call IN ITEMS dev_name dev_probe eal_iova_mode eth_dev_callback_register eth_dev_info_get eth_dev_reset
                      eth_dev_set_mtu eth_dev_socket_id eth_dev_start pktmbuf_pool_create)
  target_link_options(dpdk_driver_tests PRIVATE LINKER:--wrap=rte_${call})
endforeach()
headrace_add_dpdk_topics(dpdk_driver_tests dpdk quirks.cpp)
