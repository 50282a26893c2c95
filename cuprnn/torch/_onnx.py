def is_exporting():
    return False
