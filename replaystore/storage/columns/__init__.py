"""Reading and appending the rows of one array, with a module for each encoding."""
