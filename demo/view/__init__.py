"""What people see of a record: sentences, plots and files. All are pure functions of it."""
