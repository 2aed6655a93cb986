from headrace.cli.main import main

main(prog_name="headrace")
