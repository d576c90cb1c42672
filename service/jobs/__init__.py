"""Requests that take real work. They are parsed, done and answered in a child process, where they
hold neither the event loop nor its interpreter lock, and where a crash costs one request.
"""
