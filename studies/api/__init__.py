"""The Python API, which `import studies` gives."""
