"""Compiling a call, and warming it up until it compiles no more."""
