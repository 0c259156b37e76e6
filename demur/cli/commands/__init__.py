"""One module per subcommand. Each imports its heavy dependencies only when it runs."""
