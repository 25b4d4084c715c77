# Enables the CUDA language, and sets SPOOL_HAS_CUDA, if it is wanted and all that the module needs
# is there. Otherwise it says what is missing, and the build is for the CPU only.

include(${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake)

set(SPOOL_HAS_CUDA OFF)
if(NOT SPOOL_CUDA)
  return()
endif()

find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "spool: nvcc was not found, so this build is for the CPU only")
  return()
endif()

# Ends this file. Every check comes before enable_language, whose failure cannot be caught.
macro(spool_without_cuda problem remedy)
  message(WARNING "spool: ${problem}, so this build is for the CPU only. ${remedy}, or pass "
                  "-DSPOOL_CUDA=OFF.")
  return()
endmacro()

# Kernels take more than 4 KB of parameters, which came with 12.1.
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE banner ERROR_QUIET)
if(NOT banner MATCHES "release ([0-9]+\\.[0-9]+)")
  spool_without_cuda("${CMAKE_CUDA_COMPILER} does not give its version"
    "Set CMAKE_CUDA_COMPILER to the nvcc of CUDA 12.1 or later")
elseif(CMAKE_MATCH_1 VERSION_LESS 12.1)
  spool_without_cuda("${CMAKE_CUDA_COMPILER} is from CUDA ${CMAKE_MATCH_1}"
    "Set CMAKE_CUDA_COMPILER to the nvcc of CUDA 12.1 or later")
endif()

if(NOT DEFINED CUDAToolkit_ROOT)
  cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH CUDAToolkit_ROOT)
  cmake_path(GET CUDAToolkit_ROOT PARENT_PATH CUDAToolkit_ROOT)
endif()
# For a project that asks for 3.25, CMake 3.25.1 marks nvToolsExt as deprecated, and fails if the
# toolkit no longer has it, as CUDA 13 does not.
set(least_cmake ${CMAKE_MINIMUM_REQUIRED_VERSION})
set(CMAKE_MINIMUM_REQUIRED_VERSION 3.24)
find_package(CUDAToolkit QUIET)
set(CMAKE_MINIMUM_REQUIRED_VERSION ${least_cmake})

find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_ROOT}/include)
find_library(CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR} ${CUDAToolkit_ROOT}/lib64)
set(cudnn_remedy "Install cuDNN 9 and set CUDNN_INCLUDE_DIR and CUDNN_LIBRARY")
if(NOT CUDNN_INCLUDE_DIR OR NOT CUDNN_LIBRARY)
  spool_without_cuda("cuDNN was not found" "${cudnn_remedy}")
endif()
# Before cuDNN 8, the version was in cudnn.h.
set(definitions)
foreach(header cudnn_version.h cudnn.h)
  if(EXISTS ${CUDNN_INCLUDE_DIR}/${header})
    file(STRINGS ${CUDNN_INCLUDE_DIR}/${header} found REGEX "define +CUDNN_MAJOR")
    list(APPEND definitions ${found})
  endif()
endforeach()
if(NOT definitions MATCHES "CUDNN_MAJOR +([0-9]+)")
  spool_without_cuda("${CUDNN_INCLUDE_DIR} does not give cuDNN's version" "${cudnn_remedy}")
elseif(CMAKE_MATCH_1 LESS 9)
  spool_without_cuda("${CUDNN_INCLUDE_DIR} holds cuDNN ${CMAKE_MATCH_1}" "${cudnn_remedy}")
endif()

foreach(library cublas cusolver cusparse)
  if(NOT TARGET CUDA::${library})
    spool_without_cuda("the CUDA toolkit in ${CUDAToolkit_ROOT} lacks ${library}"
      "Install the whole toolkit")
  endif()
endforeach()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  spool_choose_architectures(architectures)
  if(NOT architectures)
    spool_without_cuda("this machine's GPU is too old for ${CMAKE_CUDA_COMPILER}"
      "spool needs compute capability 7.5, or 7.0 with CUDA 12. Set SPOOL_GPUS=common for other GPUs")
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures})
  message(STATUS "spool: the CUDA architectures are ${architectures}.")
endif()

# Each nvcc refuses the host compilers that are newer than itself.
separate_arguments(nvcc_flags NATIVE_COMMAND "${CMAKE_CUDA_FLAGS} $ENV{CUDAFLAGS}")
if(CMAKE_CUDA_HOST_COMPILER)
  list(APPEND nvcc_flags -ccbin ${CMAKE_CUDA_HOST_COMPILER})
elseif(DEFINED ENV{CUDAHOSTCXX})
  list(APPEND nvcc_flags -ccbin $ENV{CUDAHOSTCXX})
endif()
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} ${nvcc_flags} -std=c++20 -E -x cu /dev/null
  RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE complaint)
if(NOT status EQUAL 0)
  message(NOTICE "${complaint}")
  spool_without_cuda("nvcc does not work with the host compiler, as shown above"
    "Set CMAKE_CUDA_HOST_COMPILER to one that it supports")
endif()

enable_language(CUDA)
# CMake 3.25.1 does not know that nvcc has C++20.
if(NOT DEFINED CMAKE_CUDA20_STANDARD_COMPILE_OPTION)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(SPOOL_HAS_CUDA ON)
