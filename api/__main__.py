from fgc.cli import main

raise SystemExit(main())
