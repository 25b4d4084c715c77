# A project for `run`, which tries one of spool's CMake files, PART, without the rest.
cmake_minimum_required(VERSION 3.25)
project(part LANGUAGES CXX)

set(SPOOL_CUDA ON)
include(${CMAKE_CURRENT_SOURCE_DIR}/../../cmake/${PART}.cmake)
message(STATUS "CUDA is ${SPOOL_HAS_CUDA}")
message(STATUS "OpenBLAS is ${SPOOL_openblas_LIBRARY} with ${SPOOL_openblas_INCLUDE}")
