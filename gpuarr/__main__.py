from gpuarr.cli import main

raise SystemExit(main())
