cmake_minimum_required(VERSION 3.20)
project(ssp_coll LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(SSP_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined or thread")
if(SSP_SANITIZE)
  # Instrumented code takes many times as long to compile at -O3 or with full debug information.
  add_compile_options(-fsanitize=${SSP_SANITIZE} -fno-omit-frame-pointer -O1 -g1)
  add_link_options(-fsanitize=${SSP_SANITIZE})
else()
  # A small call passes through a dozen files, and is a tenth faster if they are optimized together.
  include(CheckIPOSupported)
  check_ipo_supported(RESULT whole_program LANGUAGES CXX)
endif()

# Builds every source under <folder>/native into the extension module <package>.<name>.
function(add_native_module folder package name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/native/*.cpp)
  if(NOT sources)
    return()
  endif()
  nanobind_add_module(${name} NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${sources})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(${name} SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
  # Fused multiply-add would make a result's bits depend on the processor.
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=off -fno-plt)
  target_link_options(${name} PRIVATE -ffp-contract=off)
  set_property(TARGET ${name} PROPERTY INTERPROCEDURAL_OPTIMIZATION_RELEASE ${whole_program})
  target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS ${name} LIBRARY DESTINATION ${package})
endfunction()

add_native_module(rdma rdma _fabric)
# Looked for at every build, since no dependency file lists a header that was missing.
include(CheckIncludeFileCXX)
unset(has_verbs_headers CACHE)
check_include_file_cxx(infiniband/verbs.h has_verbs_headers)
if(has_verbs_headers)
  target_compile_definitions(_fabric PRIVATE RDMA_HAS_VERBS)
endif()
add_native_module(ssp_coll ssp_coll _engine)
add_native_module(apps/matrix_factorization/ssp_mf ssp_mf _sgd)

# Ranks compare a digest of the native sources, since structs travel between them raw.
file(GLOB_RECURSE wire_sources CONFIGURE_DEPENDS rdma/native/*.[ch]pp ssp_coll/native/*.[ch]pp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${wire_sources})
set(digest "")
foreach(source ${wire_sources})
  file(SHA256 ${source} part)
  string(SHA256 digest "${digest}${part}")
endforeach()
set_property(SOURCE ssp_coll/native/python/module.cpp
             PROPERTY COMPILE_DEFINITIONS SSP_SOURCES_DIGEST="${digest}")
