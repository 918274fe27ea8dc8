// Windows gives its figures through calls, so it has no such files.
