"""python -m gpu_planner list | plan | run | queue | release | watch | doctor"""

from gpu_planner.cli.commands import main

if __name__ == "__main__":
    main()
