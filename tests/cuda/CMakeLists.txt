if(headrace_cuda_FOUND)
  add_subdirectory(driver)
endif()
