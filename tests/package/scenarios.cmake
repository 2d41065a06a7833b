# Builds and runs the project in user/ against headrace, obtained in the way that SCENARIO names.
cmake_minimum_required(VERSION 3.22)

set(configure ${CMAKE_COMMAND} -G ${GENERATOR} -DCMAKE_CXX_COMPILER=${COMPILER})
set(configure_user ${configure} -S ${CMAKE_CURRENT_LIST_DIR}/user)
set(prefix ${WORK_DIR}/prefix)
set(ENV{CMAKE_CXX_COMPILER_LAUNCHER} "${LAUNCHER}")

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

function(install_headrace)
  run(${configure} -S ${SOURCE_DIR} -B ${WORK_DIR}/headrace -DHEADRACE_BUILD_TESTS=OFF
      -DHEADRACE_BUILD_BENCH=OFF -DHEADRACE_BUILD_EXAMPLES=OFF ${ARGN})
  # Moved after the install, to show that the package holds no absolute path.
  run(${CMAKE_COMMAND} --install ${WORK_DIR}/headrace --prefix ${WORK_DIR}/staging)
  file(RENAME ${WORK_DIR}/staging ${prefix})
endfunction()

function(build_and_run_user program)
  run(${configure_user} -B ${WORK_DIR}/user -DPROGRAM=${program} -DCMAKE_EXPORT_COMPILE_COMMANDS=ON ${ARGN})
  file(READ ${WORK_DIR}/user/compile_commands.json commands)
  if(commands MATCHES "include/dpdk|rte_config|-march|-mssse3")
    message(FATAL_ERROR "DPDK's flags reached a program that does not use it: ${commands}")
  endif()
  run(${CMAKE_COMMAND} --build ${WORK_DIR}/user)
  run(${WORK_DIR}/user/user)
endfunction()

function(expect_refusal message)
  # Only headrace's results are forgotten, since finding the compiler again is most of the cost.
  execute_process(COMMAND ${configure_user} -B ${WORK_DIR}/user -UHEADRACE_* -UCMAKE_FIND_ROOT_* ${ARGN}
                  RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE errors)
  string(REGEX REPLACE "[ \n]+" " " errors "${errors}")
  if(status EQUAL 0 OR NOT errors MATCHES "${message}")
    message(FATAL_ERROR "Expected a failure that says '${message}', but got status ${status}: ${errors}")
  endif()
endfunction()

# Writes files to be found in place of a vendor's, so that any use of them stops the build.
function(poison)
  foreach(name IN LISTS ARGN)
    file(WRITE ${WORK_DIR}/poison/${name} "#error a file of a vendor was used\n")
  endforeach()
endfunction()

# Hides every library from find_library.
set(no_libraries -DCMAKE_FIND_ROOT_PATH=${WORK_DIR}/nothing -DCMAKE_FIND_ROOT_PATH_MODE_LIBRARY=ONLY)
# A result that is set already is not looked for again.
set(no_gpu_headers -DHEADRACE_CUDA_INCLUDE_DIR=OFF -DHEADRACE_DLPACK_INCLUDE_DIR=OFF)

file(REMOVE_RECURSE ${WORK_DIR})

if(SCENARIO STREQUAL "find_package")
  # Installed where there is no liburing, and used where there is.
  install_headrace(${no_libraries})
  # A user of TCP must neither include nor link anything of RDMA's, DPDK's, CUDA's or DLPack's.
  poison(infiniband/verbs.h rdma/rdma_cma.h libibverbs.so librdmacm.so cuda.h cudaTypedefs.h cuda_runtime.h
         dlpack/dlpack.h rte_config.h rte_eal.h rte_ethdev.h librte_eal.so)
  build_and_run_user(tcp -DCOMPONENTS=tcp -DCMAKE_PREFIX_PATH=${prefix} -DPOISON_DIR=${WORK_DIR}/poison
                     ${no_gpu_headers}
                     -DHEADRACE_IBVERBS_LIBRARY=${WORK_DIR}/poison/libibverbs.so
                     -DHEADRACE_RDMACM_LIBRARY=${WORK_DIR}/poison/librdmacm.so
                     -DHEADRACE_RTE_EAL_LIBRARY=${WORK_DIR}/poison/librte_eal.so)
  expect_refusal("Install libdpdk-dev" -DCMAKE_PREFIX_PATH=${prefix} ${no_libraries} -DCOMPONENTS=dpdk)
  expect_refusal("Install libibverbs-dev" -DCMAKE_PREFIX_PATH=${prefix} ${no_libraries} -DCOMPONENTS=rdma)
  expect_refusal("Install the headers of CUDA" -DCMAKE_PREFIX_PATH=${prefix} ${no_gpu_headers} -DCOMPONENTS=cuda)
  expect_refusal("no component 'pigeon'" -DCMAKE_PREFIX_PATH=${prefix} -DCOMPONENTS=pigeon)

elseif(SCENARIO STREQUAL "add_subdirectory")
  build_and_run_user(links -DHEADRACE_SOURCE=${SOURCE_DIR})

elseif(SCENARIO STREQUAL "fetch_content")
  # A repository of the working tree's files, so that this tests uncommitted changes and needs no .git.
  # It has no tests, tools or examples: a user's build must not enter those folders.
  set(repository ${WORK_DIR}/repository)
  file(COPY ${SOURCE_DIR}/CMakeLists.txt ${SOURCE_DIR}/cmake ${SOURCE_DIR}/include DESTINATION ${repository})
  # A git hook that runs the tests sets these, and they would turn the commands below on the real repository.
  foreach(variable GIT_DIR GIT_INDEX_FILE GIT_WORK_TREE)
    unset(ENV{${variable}})
  endforeach()
  set(git git -C ${repository} -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false)
  run(${git} init --quiet --initial-branch=main)
  run(${git} add .)
  run(${git} commit --quiet --message snapshot)
  build_and_run_user(links -DHEADRACE_GIT_URL=file://${repository})

elseif(SCENARIO STREQUAL "without_liburing")
  install_headrace()
  poison(liburing.h)
  build_and_run_user(shm -DCMAKE_PREFIX_PATH=${prefix} ${no_libraries} -DPOISON_DIR=${WORK_DIR}/poison)
  expect_refusal("Install liburing-dev" -DCMAKE_PREFIX_PATH=${prefix} ${no_libraries} -DCOMPONENTS=tcp)

elseif(SCENARIO STREQUAL "separate")
  install_headrace()
  # Only the library's own file may read liburing.
  poison(for-main/liburing.h)
  build_and_run_user(separate -DCOMPONENTS=tcp,auth,feed,separate -DCMAKE_PREFIX_PATH=${prefix}
                     -DMAIN_POISON_DIR=${WORK_DIR}/poison/for-main)

elseif(SCENARIO STREQUAL "cuda_and_dlpack")
  install_headrace(${no_gpu_headers})
  get_filename_component(toolkit ${CUDA_INCLUDE_DIR} DIRECTORY)
  build_and_run_user(tensors -DCOMPONENTS=cuda,dlpack -DCMAKE_PREFIX_PATH=${prefix} -DCUDAToolkit_ROOT=${toolkit})

else()
  message(FATAL_ERROR "There is no scenario '${SCENARIO}'")
endif()

file(REMOVE_RECURSE ${WORK_DIR})
