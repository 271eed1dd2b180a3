cmake_minimum_required(VERSION 3.18)
project(qkit_blockwise LANGUAGES NONE)
