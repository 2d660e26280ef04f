"""The program that confines commands with Landlock and seccomp, and supervises them.

Python takes longer to start than most commands take to run, so one launcher serves a whole run
and forks for each command. It imports little, which keeps those forks quick.
"""
