from dbcem_jax.cli.main import main

main()
