# Builds and runs the project in user/ against headrace, obtained in the way that SCENARIO names. Wherever the
# guide gives the lines for that, they are read from it.
cmake_minimum_required(VERSION 3.22)

set(source ${WORK_DIR}/source)
set(user ${WORK_DIR}/user)
set(prefix ${WORK_DIR}/prefix)
set(ENV{CMAKE_GENERATOR} ${GENERATOR})
set(ENV{CXX} ${COMPILER})
set(ENV{CMAKE_CXX_COMPILER_LAUNCHER} "${LAUNCHER}")
get_filename_component(cmake_dir ${CMAKE_COMMAND} DIRECTORY)
set(ENV{PATH} ${cmake_dir}:$ENV{PATH})

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

function(expect_text text pattern)
  string(REGEX REPLACE "[ \n]+" " " text "${text}")
  if(NOT text MATCHES "${pattern}")
    message(FATAL_ERROR "Expected '${pattern}' in: ${text}")
  endif()
endfunction()

# Further arguments are a command, which must fail and say `pattern`.
function(expect_failure pattern)
  execute_process(COMMAND ${ARGN} RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE errors)
  if(status EQUAL 0)
    message(FATAL_ERROR "Expected a failure that says '${pattern}' from: ${ARGN}")
  endif()
  expect_text("${errors}" "${pattern}")
endfunction()

# Sets `lines` to the guide's first block of code in `language` that matches `pattern`.
function(guide_lines lines language pattern)
  file(READ ${SOURCE_DIR}/docs/guide.md guide)
  if(NOT guide MATCHES "```${language}\n([^`]*${pattern}[^`]*)```")
    message(FATAL_ERROR "The guide has no block of ${language} that matches '${pattern}'")
  endif()
  set(${lines} "${CMAKE_MATCH_1}" PARENT_SCOPE)
endfunction()

# Installs by the guide's lines, and sets `output` to what they print. The argument is CMake code that hides
# packages from them.
function(install_headrace hiding)
  file(REMOVE_RECURSE ${source} ${prefix} ${WORK_DIR}/staging)
  file(MAKE_DIRECTORY ${source})
  foreach(entry IN ITEMS CMakeLists.txt README.md bench cmake docs examples tests)
    file(CREATE_LINK ${SOURCE_DIR}/${entry} ${source}/${entry} SYMBOLIC)
  endforeach()
  file(COPY ${SOURCE_DIR}/include DESTINATION ${source})
  file(WRITE ${WORK_DIR}/hiding.cmake "${hiding}")
  guide_lines(lines sh "cmake --install")
  execute_process(COMMAND ${CMAKE_COMMAND} -E env DESTDIR=${WORK_DIR}/staging
                          CMAKE_TOOLCHAIN_FILE=${WORK_DIR}/hiding.cmake sh -ec "${lines}"
                  WORKING_DIRECTORY ${source} OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
  set(output "${output}" PARENT_SCOPE)
  # It is moved after the install, to show that the package holds no absolute path.
  load_cache(${source}/build READ_WITH_PREFIX "" CMAKE_INSTALL_PREFIX)
  file(RENAME ${WORK_DIR}/staging${CMAKE_INSTALL_PREFIX} ${prefix})
endfunction()

# `obtain` and `link` are lines of CMake. Further arguments are options for it.
function(configure_user program obtain link)
  file(WRITE ${user}/obtain.cmake "${obtain}")
  file(WRITE ${user}/link.cmake "${link}")
  run(${CMAKE_COMMAND} -S ${user} -B ${user}/build -DPROGRAM=${program} -DCMAKE_PREFIX_PATH=${prefix}
      -DCMAKE_EXPORT_COMPILE_COMMANDS=ON ${ARGN})
  file(READ ${user}/build/compile_commands.json commands)
  if(commands MATCHES "include/dpdk|rte_config|-march|-mssse3")
    message(FATAL_ERROR "DPDK's flags reached a program that does not use it: ${commands}")
  endif()
endfunction()

# The arguments name the parts of the library that this must compile, as often as it must.
function(build_and_run_user)
  run(${CMAKE_COMMAND} --build ${user}/build --target loader ${other_targets})
  run(${user}/build/loader)
  expect_parts(${ARGN})
endfunction()

function(expect_parts)
  file(GLOB_RECURSE objects ${user}/build/*.o)
  list(FILTER objects INCLUDE REGEX "/headrace/separate[./]")
  list(TRANSFORM objects REPLACE "^.*/([a-z]+)\\.cpp\\.o$" "\\1")
  list(SORT objects)
  if(NOT "${objects}" STREQUAL "${ARGN}")
    message(FATAL_ERROR "Expected the parts '${ARGN}' to be compiled, but got '${objects}'")
  endif()
endfunction()

function(expect_refusal component pattern)
  file(WRITE ${user}/obtain.cmake "find_package(headrace 0.1 REQUIRED COMPONENTS ${component})")
  # Only headrace's results are forgotten, since finding the compiler again is most of the cost.
  expect_failure(${pattern} ${CMAKE_COMMAND} -S ${user} -B ${user}/build -UHEADRACE_* -UCMAKE_FIND_ROOT_* ${ARGN})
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
set(poisoned_libraries -DHEADRACE_IBVERBS_LIBRARY=${WORK_DIR}/poison/libibverbs.so
                       -DHEADRACE_RDMACM_LIBRARY=${WORK_DIR}/poison/librdmacm.so
                       -DHEADRACE_RTE_EAL_LIBRARY=${WORK_DIR}/poison/librte_eal.so)
set(only_boost "
  set(CMAKE_FIND_ROOT_PATH ${WORK_DIR}/nothing)
  set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
  set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
  set(CMAKE_DISABLE_FIND_PACKAGE_Catch2 ON)
  set(CMAKE_DISABLE_FIND_PACKAGE_PkgConfig ON)
  set(CMAKE_DISABLE_FIND_PACKAGE_Python3 ON)
  set(Boost_DIR ${BOOST_DIR})")
# The vendors' libraries are there, and what only the tests and tools need is not.
set(only_vendors "
  set(CMAKE_DISABLE_FIND_PACKAGE_Catch2 ON)
  set(HEADRACE_CLI11_INCLUDE_DIR OFF CACHE PATH \"\")")
guide_lines(find_tcp cmake "find_package")
guide_lines(link_tcp cmake "headrace::tcp\\)")
guide_lines(link_separate cmake "headrace::separate\\)")

file(REMOVE_RECURSE ${WORK_DIR})
file(COPY ${CMAKE_CURRENT_LIST_DIR}/user DESTINATION ${WORK_DIR})

if(SCENARIO STREQUAL "install")
  install_headrace("${only_vendors}")
  expect_text("${output}" "The tests are left out. Catch2 .* The tools are left out. CLI11 ")
  set(reconfigure ${CMAKE_COMMAND} -S ${source} -B ${source}/build)
  expect_failure("The tests cannot be built. .* install catch2" ${reconfigure} -DHEADRACE_BUILD_TESTS=ON)
  expect_failure("The tools cannot be built. .* install libcli11-dev" ${reconfigure} -DHEADRACE_BUILD_TESTS=OFF
                 -DHEADRACE_BUILD_BENCH=ON)

elseif(SCENARIO STREQUAL "find_package")
  # It is installed where there is nothing but Boost, and used where there is liburing.
  install_headrace("${only_boost}")
  expect_text("${output}" "The examples are left out. headrace::tcp is not available")
  # A user of TCP must neither include nor link anything of RDMA's, DPDK's, CUDA's or DLPack's.
  poison(infiniband/verbs.h rdma/rdma_cma.h libibverbs.so librdmacm.so cuda.h cudaTypedefs.h cuda_runtime.h
         dlpack/dlpack.h rte_config.h rte_eal.h rte_ethdev.h librte_eal.so)
  configure_user(main.cpp "${find_tcp}" "${link_tcp}" -DDEFINITIONS=USE_TCP -DPOISON_DIR=${WORK_DIR}/poison
                 ${no_gpu_headers} ${poisoned_libraries})
  build_and_run_user()
  expect_refusal(dpdk "Install libdpdk-dev" ${no_libraries})
  expect_refusal(rdma "Install libibverbs-dev" ${no_libraries})
  expect_refusal(cuda "Install the headers of CUDA" ${no_gpu_headers})
  expect_refusal(pigeon "no component 'pigeon'")

elseif(SCENARIO STREQUAL "add_subdirectory")
  file(CREATE_LINK ${SOURCE_DIR} ${user}/headrace SYMBOLIC)
  guide_lines(obtain cmake "add_subdirectory")
  # The libraries are only configured, to check their exports. The tools already link headrace::separate this way.
  configure_user(links.cpp "${obtain}" "${link_tcp}" -DWITH_LIBRARIES=ON -DHEADRACE_INSTALL=ON)
  build_and_run_user()

elseif(SCENARIO STREQUAL "fetch_content")
  # A repository of the working tree's files, so that this tests uncommitted changes and needs no .git.
  # It has no tests, tools or examples: a user's build must not enter those folders.
  file(COPY ${SOURCE_DIR}/CMakeLists.txt ${SOURCE_DIR}/cmake ${SOURCE_DIR}/include DESTINATION ${source})
  # A git hook that runs the tests sets these, and they would turn the commands below on the real repository.
  foreach(variable GIT_DIR GIT_INDEX_FILE GIT_WORK_TREE)
    unset(ENV{${variable}})
  endforeach()
  set(git git -C ${source} -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false)
  run(${git} init --quiet --initial-branch=main)
  run(${git} add .)
  run(${git} commit --quiet --message snapshot)
  guide_lines(obtain cmake "FetchContent_Declare")
  string(REPLACE "<url>" file://${source} obtain "${obtain}")
  configure_user(links.cpp "${obtain}" "${link_tcp}" -DWITH_LIBRARIES=ON -DHEADRACE_INSTALL=ON)
  build_and_run_user()

elseif(SCENARIO STREQUAL "without_liburing")
  # It is installed where there is liburing, and used where there is none.
  install_headrace("${only_vendors}")
  poison(liburing.h)
  configure_user(main.cpp "find_package(headrace 0.1 REQUIRED)"
                 "target_link_libraries(loader PRIVATE headrace::headrace)" ${no_libraries}
                 -DPOISON_DIR=${WORK_DIR}/poison)
  build_and_run_user()
  expect_refusal(tcp "Install liburing-dev" ${no_libraries})

elseif(SCENARIO STREQUAL "separate")
  install_headrace("${only_boost}")
  # Only the library's own files may read liburing, and nothing may link another transport's vendor.
  poison(liburing.h libibverbs.so librdmacm.so librte_eal.so)
  configure_user(main.cpp "${find_tcp}" "${link_separate}" -DDEFINITIONS=USE_TCP -DPOISON_DIR=${WORK_DIR}/poison
                 -DWITH_MODULE=ON -DWITH_LIBRARIES=ON -DCMAKE_CXX_VISIBILITY_PRESET=hidden ${poisoned_libraries})
  file(READ ${user}/build/compile_commands.json commands)
  string(REGEX MATCHALL "[a-z_]+\\.dir/[^ ]*/separate\\.cpp\\.o -c" own_copies "${commands}")
  list(TRANSFORM own_copies REPLACE "\\.dir/.*" "")
  list(SORT own_copies)
  expect_text("${own_copies}" "^by_definition;by_option;object_feeder$")
  # Three targets in three directories share one copy of each part.
  set(other_targets module static_program archive_program)
  build_and_run_user(auth channel engine feed tcp)
  run(${user}/build/libraries/static_program)
  run(${user}/build/libraries/archive_program)
  # The names stay mangled, since a template of the standard library may return one of headrace's types.
  execute_process(COMMAND nm -D --defined-only ${user}/build/module/libmodule.so OUTPUT_VARIABLE exported
                  COMMAND_ERROR_IS_FATAL ANY)
  if(exported MATCHES " _Z[A-Z]*8headrace[^\n]*")
    message(FATAL_ERROR "A module with hidden visibility exports ${CMAKE_MATCH_0}")
  endif()
  run(${CMAKE_COMMAND} --build ${user}/build --target object_program)
  run(${user}/build/libraries/object_program)

elseif(SCENARIO STREQUAL "separate_by_hand")
  file(CREATE_LINK ${SOURCE_DIR} ${user}/headrace SYMBOLIC)
  file(WRITE ${user}/loader.cpp "#define USE_TCP\n#include \"feeds.cpp\"\n")
  guide_lines(lines sh "separate\\.cpp")
  list(JOIN LAUNCHER " " launcher)
  string(REPLACE "g++" "${launcher} ${COMPILER}" lines "${lines}")
  execute_process(COMMAND sh -ec "${lines}" WORKING_DIRECTORY ${user} COMMAND_ERROR_IS_FATAL ANY)
  run(${user}/loader)

elseif(SCENARIO STREQUAL "dpdk_with_log_library")
  # These stand for the libraries of DPDK 23.11 or later, in which only librte_log has the log.
  set(dpdk ${WORK_DIR}/dpdk)
  file(WRITE ${dpdk}/include/rte_ethdev.h "extern \"C\" int rte_openlog_stream(void*);\n")
  file(WRITE ${dpdk}/lib/log.cpp "extern \"C\" int rte_openlog_stream(void*) { return 0; }\n")
  foreach(name IN ITEMS log eal ethdev mbuf mempool ring)
    file(TOUCH ${dpdk}/lib/${name}.cpp)
    run(${COMPILER} -shared -fPIC ${dpdk}/lib/${name}.cpp -o ${dpdk}/lib/librte_${name}.so)
  endforeach()
  install_headrace("${only_boost}")
  file(WRITE ${user}/obtain.cmake "find_package(headrace 0.1 REQUIRED COMPONENTS dpdk)")
  file(WRITE ${user}/link.cmake "target_link_libraries(loader PRIVATE headrace::dpdk)")
  run(${CMAKE_COMMAND} -S ${user} -B ${user}/build -DPROGRAM=dpdk_log.cpp -DCMAKE_PREFIX_PATH=${dpdk}
      -Dheadrace_ROOT=${prefix} -DCMAKE_DISABLE_FIND_PACKAGE_PkgConfig=ON)
  build_and_run_user()

elseif(SCENARIO STREQUAL "cuda_and_dlpack")
  install_headrace("${only_boost}")
  get_filename_component(toolkit ${CUDA_INCLUDE_DIR} DIRECTORY)
  configure_user(tensors.cpp "find_package(headrace 0.1 REQUIRED COMPONENTS cuda dlpack)"
                 "target_link_libraries(loader PRIVATE headrace::cuda headrace::dlpack)" -DCUDAToolkit_ROOT=${toolkit})
  build_and_run_user()

else()
  message(FATAL_ERROR "There is no scenario '${SCENARIO}'")
endif()

file(REMOVE_RECURSE ${WORK_DIR})
