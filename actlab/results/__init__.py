"""What stacks and models share on their way to a result, and the results that users are given."""
