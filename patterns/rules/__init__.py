"""The built-in rules. Each file or package here holds one."""
