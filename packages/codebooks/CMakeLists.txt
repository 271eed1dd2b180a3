cmake_minimum_required(VERSION 3.18)
project(qkit_codebooks LANGUAGES NONE)
option(QKIT_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler was found: qkit-codebooks will use its PyTorch references on the CPU.")
  return()
endif()
enable_language(CXX)

if(QKIT_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

file(GLOB SOURCES src/qkit_codebooks/_cpu/*.cpp src/qkit_codebooks/_runtime/*.cpp)

# One library per instruction set; `_runtime/native.py` picks at run time.
function(add_build name)
  add_library(${name} MODULE ${SOURCES})
  set_target_properties(${name} PROPERTIES
    PREFIX "libqkit_codebooks_" SUFFIX ".so" CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_compile_options(${name} PRIVATE ${ARGN})
  install(TARGETS ${name} DESTINATION qkit_codebooks/_cpu)
endfunction()

add_build(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  add_build(avx2 -DQKIT_AVX2 -mavx2 -mfma)
  add_build(avx512 -DQKIT_AVX512 -mavx2 -mfma -mavx512f -mavx512vl -mavx512bw -mprefer-vector-width=512)
endif()
