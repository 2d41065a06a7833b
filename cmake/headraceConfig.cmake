# find_package(headrace [COMPONENTS feed separate auth tcp rdma dpdk cuda dlpack]). Every back end whose vendor library is present gets its
# target; naming one as a component makes its absence an error.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(Boost 1.74 CONFIG)

include("${CMAKE_CURRENT_LIST_DIR}/headraceTargets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/headraceBackends.cmake")
if(CMAKE_CXX_COMPILER_LOADED)
  include("${CMAKE_CURRENT_LIST_DIR}/headraceSeparate.cmake")
  get_target_property(_headrace_include_dirs headrace::headrace INTERFACE_INCLUDE_DIRECTORIES)
  list(GET _headrace_include_dirs 0 _headrace_include_dir)
  _headrace_add_library(headrace_compiled "${_headrace_include_dir}")
endif()
set(headrace_headrace_FOUND TRUE)
set(headrace_feed_FOUND TRUE)
set(headrace_separate_FOUND TRUE)

foreach(_headrace_component IN LISTS headrace_FIND_COMPONENTS)
  if(headrace_FIND_REQUIRED_${_headrace_component} AND NOT headrace_${_headrace_component}_FOUND)
    set(headrace_FOUND FALSE)
    if(_headrace_component IN_LIST headrace_BACKENDS)
      set(headrace_NOT_FOUND_MESSAGE "${headrace_${_headrace_component}_MISSING}")
    else()
      set(headrace_NOT_FOUND_MESSAGE
          "headrace has no component '${_headrace_component}'. The components are: feed;separate;${headrace_BACKENDS}.")
    endif()
  endif()
endforeach()
