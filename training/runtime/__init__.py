"""What any job needs from its machine: devices, processes, files, downloads and progress bars."""
