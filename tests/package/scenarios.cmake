# Builds and runs the project in user/ against headrace, obtained in the way that SCENARIO names.
cmake_minimum_required(VERSION 3.22)

set(configure ${CMAKE_COMMAND} -G ${GENERATOR} -DCMAKE_CXX_COMPILER=${COMPILER})
set(configure_user ${configure} -S ${CMAKE_CURRENT_LIST_DIR}/user)
set(prefix ${WORK_DIR}/prefix)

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

function(build_and_run_user transport)
  run(${configure_user} -B ${WORK_DIR}/user -DTRANSPORT=${transport} ${ARGN})
  run(${CMAKE_COMMAND} --build ${WORK_DIR}/user)
  run(${WORK_DIR}/user/user ${transport})
endfunction()

function(expect_refusal message)
  file(REMOVE_RECURSE ${WORK_DIR}/refused)
  execute_process(COMMAND ${configure_user} -B ${WORK_DIR}/refused ${ARGN}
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

file(REMOVE_RECURSE ${WORK_DIR})

if(SCENARIO STREQUAL "find_package")
  # Installed where there is no liburing, and used where there is.
  install_headrace(${no_libraries})
  # A user of TCP must neither include nor link anything of RDMA's.
  poison(infiniband/verbs.h rdma/rdma_cma.h libibverbs.so librdmacm.so)
  build_and_run_user(tcp -DCMAKE_PREFIX_PATH=${prefix} -DPOISON_DIR=${WORK_DIR}/poison
                     -DHEADRACE_IBVERBS_LIBRARY=${WORK_DIR}/poison/libibverbs.so
                     -DHEADRACE_RDMACM_LIBRARY=${WORK_DIR}/poison/librdmacm.so)
  expect_refusal("Install libibverbs-dev" -DCMAKE_PREFIX_PATH=${prefix} ${no_libraries} -DTRANSPORT=rdma)
  expect_refusal("no component 'pigeon'" -DCMAKE_PREFIX_PATH=${prefix} -DTRANSPORT=pigeon)

elseif(SCENARIO STREQUAL "add_subdirectory")
  build_and_run_user(tcp -DHEADRACE_SOURCE=${SOURCE_DIR})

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
  build_and_run_user(tcp -DHEADRACE_GIT_URL=file://${repository})

elseif(SCENARIO STREQUAL "without_liburing")
  install_headrace()
  poison(liburing.h)
  build_and_run_user(shm -DCMAKE_PREFIX_PATH=${prefix} ${no_libraries} -DPOISON_DIR=${WORK_DIR}/poison)
  expect_refusal("Install liburing-dev" -DCMAKE_PREFIX_PATH=${prefix} ${no_libraries} -DTRANSPORT=tcp)

else()
  message(FATAL_ERROR "There is no scenario '${SCENARIO}'")
endif()

file(REMOVE_RECURSE ${WORK_DIR})
